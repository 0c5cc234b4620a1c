"""Records the default mode's steps on questions, replays them under a policy, and fits that policy."""
