"""The console at `/`: a page of static files, and the routes that it reads."""
