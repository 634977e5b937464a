# For development: the passwords are well known, so every port stays on 127.0.0.1.
name: agent-bus

services:
  rabbitmq:
    # Unlike a plain install, this image lets guest/guest in from other hosts.
    image: rabbitmq:4.2.5-management
    # The data is filed under the host name, so a new name would start empty.
    hostname: rabbitmq
    # As root, an early health check could write an Erlang cookie that the server cannot read.
    user: rabbitmq
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
    healthcheck:
      test: [CMD, rabbitmq-diagnostics, -q, check_port_listener, "5672"]
      interval: 5s
      timeout: 15s
      retries: 12
      start_period: 30s
    restart: unless-stopped

  agents:
    build: .
    command: [bus, run, bus_agents.demo]
    environment:
      BUS_URL: amqp://guest:guest@rabbitmq:5672/
      # For PostgreSQL, use its profile and AGENTS_LEDGER=postgresql://bus:bus@postgres/bus
      BUS_LEDGER: ${AGENTS_LEDGER:-/ledger}
    volumes:
      - ledger:/ledger
    depends_on:
      rabbitmq:
        condition: service_healthy
      postgres:
        condition: service_healthy
        required: false
    init: true
    stop_grace_period: 20s
    restart: unless-stopped

  dashboard:
    build: .
    # Inside its container it must listen on every address, and so it needs a token.
    command: [bus, dashboard, --host, 0.0.0.0, --allow-host, dashboard]
    environment:
      BUS_URL: amqp://guest:guest@rabbitmq:5672/
      BUS_DASHBOARD_TOKEN: ${BUS_DASHBOARD_TOKEN:-development}
    ports:
      - 127.0.0.1:8377:8377
    volumes:
      # Its own ledger, for cancels, answers and replays that are still on their way.
      - dashboard:/ledger
    depends_on:
      rabbitmq:
        condition: service_healthy
    init: true
    restart: unless-stopped

  postgres:
    image: postgres:17.6
    profiles: [postgres]
    environment:
      POSTGRES_USER: bus
      POSTGRES_PASSWORD: bus
    ports:
      - 127.0.0.1:5432:5432
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the image's throwaway first server answers on the Unix socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, bus]
      interval: 5s
      timeout: 5s
      retries: 12
    restart: unless-stopped

volumes:
  rabbitmq:
  ledger:
  dashboard:
  postgres:
