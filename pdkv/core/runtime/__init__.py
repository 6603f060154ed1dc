"""What every part of the core runs on: coroutines, requests, jobs and retries."""
