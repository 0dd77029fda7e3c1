"""Images and audio: from what a caller sends to what a tower reads."""
