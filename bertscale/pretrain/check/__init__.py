"""`bertscale check`: does this cluster compute rightly, and how fast?"""
