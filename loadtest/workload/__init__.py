"""What is sent and when: prompts, images, datasets, traces and arrival times. No network."""
