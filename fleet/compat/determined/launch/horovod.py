"""The same as `fleet.launch.horovod`."""

from fleet.launch.horovod import main

if __name__ == "__main__":
    main()
