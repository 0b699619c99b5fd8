"""Wire protocols as bytes in and events out. Nothing here knows a socket or a clock."""
