"""Programs for a memory limit of 300 MiB. They run under a worker that watches, and under one that has cgroups."""

LIMIT = "300MiB"

RANK_1_LEAKS = """
    import os, time
    held = []
    while True:
        if os.environ["RANK"] == "1" and len(held) < 60:
            held.append(b"x" * (10 << 20))
        time.sleep(0.01)
"""

LOADERS_LEAK = """
    import time, torch
    class Leaky(torch.utils.data.IterableDataset):
        def __iter__(self):
            self.held = b"x" * (170 << 20)
            time.sleep(3600)
    next(iter(torch.utils.data.DataLoader(Leaky(), num_workers=3)))
"""

CHILDREN_WRITE_TO_THEIR_COPIES = """
    import os, signal, time
    data = bytearray(b"x") * (150 << 20)
    if os.fork() == 0 or os.fork() == 0 or os.fork() == 0:
        time.sleep(0.5)
        data[::4096] = b"y" * len(data[::4096])
    signal.pause()
"""

FILLS_SHARED_MEMORY = """
    import signal, torch
    held = [torch.ones(20 << 20, dtype=torch.uint8).share_memory_() for _ in range(20)]
    signal.pause()
"""

INNOCENT = """
    import mmap, os, subprocess, time, torch
    from fleet.train.torch import save_state
    data = torch.ones(170 << 20, dtype=torch.uint8)
    with open("cached", "w+b") as file:
        for _ in range(400):
            file.write(bytes(1 << 20))
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)
    os.remove("cached")
    assert not any(mapped[::4096])

    class Shared(torch.utils.data.Dataset):
        def __len__(self):
            return 8
        def __getitem__(self, index):
            time.sleep(0.3)
            return data[::4096].sum()

    model = torch.nn.Module()
    model.register_buffer("data", data)
    for epoch in range(2):
        save_state({"epoch": epoch}, model=model)
        for batch in torch.utils.data.DataLoader(Shared(), num_workers=4):
            subprocess.run("true")
"""
"""With its loaders, a mapped file, torch and its checkpoints' buffers, it maps several times the limit."""
