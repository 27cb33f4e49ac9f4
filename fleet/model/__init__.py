"""Plain data shared by every part of Fleet. Nothing here does I/O."""
