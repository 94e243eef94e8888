"""segserve. A request passes through connection, middleware, routes, upload and workers."""
