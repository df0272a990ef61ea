"""What skill vectors say about a subject: distances, clusters, Mantel tests, figures, the page."""
