collect_ignore = ["reported"]  # scripts, which test_reported.py runs
