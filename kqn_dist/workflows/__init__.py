"""What each command does, from the layers below and with no terminal in sight."""
