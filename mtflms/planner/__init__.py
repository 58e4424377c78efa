"""Plain data and algorithms: the Program, its order, the planners, the simulator and the checker."""
