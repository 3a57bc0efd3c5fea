"""Coarse-grained calls: functions, objects, modules and compiled graphs that live on a worker."""
