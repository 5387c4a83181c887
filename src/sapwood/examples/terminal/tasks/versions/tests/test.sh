#!/bin/bash
cd /app
if PYTHONPATH=/app python3 -P /tests/check.py 2>&1 | tee /logs/verifier/log.txt | tail -n 1 | grep -qx OK; then
  echo 1 > /logs/verifier/reward.txt
else
  echo 0 > /logs/verifier/reward.txt
fi
