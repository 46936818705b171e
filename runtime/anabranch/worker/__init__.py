"""Runs branches against a replica, and replays them until they merge."""
