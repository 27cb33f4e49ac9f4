"""The scheduler: which waiting job goes next (`queue`), on which nodes (`placement`), and who stops for it.

A job that cannot start at once gets one of two promises. A claim covers the resources that its victims, or its own last
attempt, are giving up (`preemption`, `graceful_stop`). A hold keeps resources for the first job in line as they come
free, and short jobs may use those meanwhile (`backfill`).
"""
