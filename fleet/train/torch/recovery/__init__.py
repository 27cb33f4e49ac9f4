"""Live recovery: a failed rank is replaced while its peers keep their processes, and the result stays exact.

- `recoverable` is the public class, and `units` runs each step so that it either happens on all ranks or on none.
- `rank_state` captures and installs a rank's state. `state` takes the named objects apart into what all ranks share
  and what is the rank's own, with `packing`, and `positions` covers the data.
- `mirror` keeps each rank's own state with a peer, and `undo` a slice of the shared state from before the step.
- `orders` hears of a replacement, `groups` forms the new process group, and `plan` chooses where to go on from.
- `healing` then moves the state, and `inheritance` takes a replacement from there to where its peers wait.

`fleet.train.rejoining` gets a replacement through its program's set-up, and `fleet.train.row_log` keeps its metrics.
"""
