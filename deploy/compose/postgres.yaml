# Laid over compose.yaml, this keeps the server's tables and durable tensors in PostgreSQL, which
# only the other containers can reach. second.yaml adds another server.
services:
  vecreduce:
    environment:
      FLAGS_database: postgresql://vecreduce@postgres/vecreduce
      PGPASSWORD: ${POSTGRES_PASSWORD:-vecreduce}
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:17
    restart: unless-stopped
    user: postgres
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      POSTGRES_USER: vecreduce
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-vecreduce}  # read at the first start alone
    volumes: ["database:/var/lib/postgresql/data"]
    shm_size: 256mb
    healthcheck:
      # By TCP, on which the image does not listen while it sets the database up.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=vecreduce]
      interval: 2s
      retries: 30

volumes:
  database:
