"""Moving bytes: one narrow interface, over RabbitMQ or in memory."""
