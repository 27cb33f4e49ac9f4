"""The same as `fleet.launch.torch_distributed`."""

from fleet.launch.torch_distributed import main

if __name__ == "__main__":
    main()
