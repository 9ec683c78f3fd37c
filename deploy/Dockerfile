# From the top of the repository: docker build -f deploy/Dockerfile -t tensorswap .
ARG NODE_VERSION=22

FROM node:${NODE_VERSION}-bookworm AS build
WORKDIR /opt/tensorswap
COPY . .
# Installing carries on without the addon, so the second step makes sure of it.
RUN npm ci \
 && node -e "require('./build/Release/tensorswap.node')" \
 && npm prune --omit=dev --ignore-scripts

FROM node:${NODE_VERSION}-bookworm-slim
WORKDIR /opt/tensorswap
COPY --from=build /opt/tensorswap/package.json /opt/tensorswap/LICENSE ./
COPY --from=build /opt/tensorswap/bin bin
COPY --from=build /opt/tensorswap/dist dist
COPY --from=build /opt/tensorswap/node_modules node_modules
COPY --from=build /opt/tensorswap/build/Release/tensorswap.node build/Release/
RUN ln -s /opt/tensorswap/bin/tensorswap.js /usr/local/bin/tensorswap \
 && install -d -o 1000 -g 1000 -m 700 /var/lib/tensorswap /run/tensorswap

ENV TENSORSWAP_HOME=/var/lib/tensorswap
ENV TENSORSWAP_SOCKET=/run/tensorswap/control.sock
# The user's own home is read-only in a pod, and would be lost with a container.
ENV HF_HOME=/var/lib/tensorswap/huggingface
USER 1000:1000
WORKDIR /var/lib/tensorswap
VOLUME /var/lib/tensorswap
EXPOSE 7447 7448
HEALTHCHECK --start-period=30s CMD ["tensorswap", "status"]
ENTRYPOINT ["tensorswap"]
CMD ["daemon"]
