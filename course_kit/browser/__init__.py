"""What the course opens in a browser: the server behind `try`, and the scripts that its pages and the site need."""
