"""The scalar IR, in which each op and each format is described once for every target."""
