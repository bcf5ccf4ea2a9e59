# The gateway in front of the example server and its database, with traces in Jaeger. See docs/reference/serving/deployment.md.
name: stateward

x-example: &example
  build: {context: .., dockerfile: deploy/Dockerfile, target: example}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    volumes:
      - database:/var/lib/postgresql/data
      - ../gateway/stateward/example/schema.sql:/docker-entrypoint-initdb.d/1.sql:ro
      - ./example/identities.sql:/docker-entrypoint-initdb.d/2.sql:ro
      - ../gateway/stateward/example/seed.sql:/docker-entrypoint-initdb.d/3.sql:ro
    healthcheck:
      # Over TCP, since the server that runs the first scripts listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=shop]
      interval: 2s
      retries: 30
    networks: [data]

  desk:
    <<: *example
    entrypoint: [tini, --, python, server.py]
    command: ["postgresql+psycopg://shop@postgres/shop", "0.0.0.0:8000"]
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8000))"]
      interval: 2s
      retries: 30
    depends_on:
      postgres: {condition: service_healthy}
    networks: [data]

  gateway:
    <<: *example
    command: [serve, -c, deployed.yaml, --host, 0.0.0.0, --public-url, "http://gateway:8765", --unattached, refuse]
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
      STATEWARD_TOKEN: ${STATEWARD_TOKEN:?set it in deploy/.env}
      STATEWARD_AGENT_TOKEN: ${STATEWARD_AGENT_TOKEN:?set it in deploy/.env}
      OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
      OTEL_METRICS_EXPORTER: none # Jaeger takes only traces
    ports: ["127.0.0.1:8765:8765"]
    volumes: ["records:/var/lib/stateward"]
    stop_grace_period: 90s # to finish open trials and put the database back
    depends_on:
      desk: {condition: service_healthy}
      collector: {condition: service_started}
    networks: [agents, data, telemetry]

  # The agent's side. It shares no network with the database or the server.
  trials:
    <<: *example
    profiles: [trials]
    entrypoint: [tini, --, stateward, run, -c, deployed.yaml, --home, /tmp/home, --gateway, "http://gateway:8765"]
    command: [--agent, careful]
    environment:
      STATEWARD_TOKEN: ${STATEWARD_TOKEN:?set it in deploy/.env}
    healthcheck: {disable: true}
    depends_on:
      gateway: {condition: service_healthy}
    networks: [agents]

  collector:
    image: otel/opentelemetry-collector:0.139.0
    command: [--config=/etc/collector.yaml]
    environment:
      LISTEN_ADDRESS: 0.0.0.0:4318
      JAEGER_URL: http://jaeger:4318
    volumes: ["./collector.yaml:/etc/collector.yaml:ro"]
    depends_on: [jaeger]
    networks: [telemetry]

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    ports: ["127.0.0.1:16686:16686"]
    networks: [telemetry]

networks:
  agents:
  data: {internal: true}
  telemetry:

volumes:
  database:
  records:
