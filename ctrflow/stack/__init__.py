"""`ctrflow up`: the dashboards, a worker and the model servers on one machine. Private."""
