"""The self-contained HTML report: `builder` creates its galleries in the test processes, and `page` renders it."""
