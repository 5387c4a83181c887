FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends default-jdk-headless maven junit4 \
    libmaven-compiler-plugin-java libmaven-resources-plugin-java libsurefire-java
ENV MAVEN_OPTS="-Dmaven.repo.local=/usr/share/maven-repo -Xmx256m -XX:+UseSerialGC -XX:TieredStopAtLevel=1"
WORKDIR /app
COPY repo/ ./
