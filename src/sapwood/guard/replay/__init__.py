"""Running a step again, under any observers, and leaving no trace of that."""
