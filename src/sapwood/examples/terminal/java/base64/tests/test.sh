#!/bin/bash
cd /app
rm -rf target src/test
mkdir -p src/test/java && cp /tests/TokensTest.java src/test/java/
# The report shows that the tests ran, which a build that skips them would not.
if mvn -o -B -q test && grep -q 'Tests run: 2, Failures: 0, Errors: 0, Skipped: 0' target/surefire-reports/*.txt; then
  echo 1 > /logs/verifier/reward.txt
else
  echo 0 > /logs/verifier/reward.txt
fi
