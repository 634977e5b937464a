FROM python:3.13-slim

COPY . /src
# A new volume takes its owner from the folder that it is mounted on.
RUN pip install --no-cache-dir '/src[postgres]' \
    && useradd --create-home --uid 1000 bus \
    && install -d -o bus -g bus /ledger

USER bus
WORKDIR /home/bus
ENV BUS_LEDGER=/ledger PYTHONUNBUFFERED=1
CMD ["bus", "run", "bus_agents.demo"]
