"""The same as `fleet.launch.deepspeed`."""

from fleet.launch.deepspeed import main

if __name__ == "__main__":
    main()
