"""From frames to feature planes on a ladder of scales. Nothing here knows the part."""
