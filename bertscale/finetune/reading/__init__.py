"""From the user's labelled files to items: splits, columns, the names of labels, tags and spans."""
