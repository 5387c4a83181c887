#!/bin/bash
sed -i 's|part.strip()|int(part)|' versions.py
