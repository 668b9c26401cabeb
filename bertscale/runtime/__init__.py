"""The process's place in a job: its device, the other ranks, signals and watchdogs. Nothing here trains."""
