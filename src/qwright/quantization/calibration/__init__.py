"""Run samples through the float model: statistics, Hessians, ranges and sensitivities."""
