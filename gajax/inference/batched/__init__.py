"""Standard errors and statuses of many data sets at once, traced with a batch axis."""
