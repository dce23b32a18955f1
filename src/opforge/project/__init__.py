"""What a project is: its operator folders, settings and manifest. Needs no compiler."""
