"""The scheduler: which waiting job goes next, on which nodes, and which running jobs make room for it."""
