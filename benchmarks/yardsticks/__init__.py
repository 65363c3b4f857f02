"""The ads-20k workload and the baselines that Fulmen is measured against."""
