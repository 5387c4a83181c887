#!/bin/bash
sed -i 's|release>8|release>17|' pom.xml
sed -i 's|javax.*Binary|java.util.Base64.getEncoder().encodeToString|' src/main/java/Tokens.java
