"""Hosts a coordinator and its workers on Ray."""
