# ctrflow for a team: see docs/team.md. Secrets come from the environment, or from a file .env beside this one.
# Ports are published on loopback only. To reach them from elsewhere, put a proxy with TLS in front.
name: ctrflow

x-image: &image
  image: ctrflow
  pull_policy: never # the service `buckets` builds this image, and `server` builds its own
  init: true
  restart: unless-stopped

x-s3: &s3
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1

x-registry: &registry
  <<: *s3
  CTRFLOW_STORE: redis://:${CTRFLOW_TOKEN:?}@valkey:6379 # for live features
  MLFLOW_TRACKING_URI: http://mlflow:5000
  MLFLOW_TRACKING_USERNAME: admin
  MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?}

x-links: &links # where a browser finds the two dashboards
  PREFECT_UI_URL: http://127.0.0.1:4200
  CTRFLOW_MLFLOW_UI_URL: http://127.0.0.1:5000

x-clients: &clients
  <<: [*registry, *links]
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}

x-health-check: &health-check {interval: 5s, timeout: 5s, retries: 60}

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: ctrflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      <<: *health-check
      test: [CMD, pg_isready, --host=127.0.0.1, --username=ctrflow]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only its S3 port asks for the keys, so the others stay inside its container.
    command: [server, -dir=/data, -ip=127.0.0.1, -s3, -s3.ip.bind=0.0.0.0, -s3.port=8333, -s3.port.iceberg=0,
              -volume.max=0, -master.volumeSizeLimitMB=1024]
    environment: *s3
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]

  valkey: # the store of events. Its password is the server's token, whose holders may post events anyway
    image: valkey/valkey:9
    restart: unless-stopped
    user: valkey
    # It syncs each event to disk before it answers. The settings come on stdin, to keep the password out of `ps`.
    command:
      - sh
      - -c
      - |
        exec valkey-server - <<END
        bind 0.0.0.0
        port 6379
        requirepass "$$CTRFLOW_TOKEN"
        appendonly yes
        appendfsync always
        save ""
        END
    environment:
      CTRFLOW_TOKEN: ${CTRFLOW_TOKEN:?}
    volumes: [valkey:/data]

  buckets:
    <<: *image
    build: {context: .., dockerfile: infra/Dockerfile}
    restart: on-failure
    command: [python, -c, "import s3fs; [s3fs.S3FileSystem().makedirs(name, exist_ok=True) for name in ('logs', 'models')]"]
    environment: *s3
    depends_on: [s3]

  prefect:
    <<: *image
    command: [prefect, server, start, --host=0.0.0.0, --port=4200]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://ctrflow@postgres:5432/prefect
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}
      PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_UI_URL: http://127.0.0.1:4200
    ports: ["127.0.0.1:4200:4200"]
    depends_on: {postgres: {condition: service_healthy}}
    healthcheck:
      <<: *health-check
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/health')"]

  mlflow:
    <<: *image
    command: [mlflow, server, --host=0.0.0.0, --port=5000, --workers=2, --no-serve-artifacts, --app-name=basic-auth,
              "--default-artifact-root=s3://models", "--allowed-hosts=mlflow:5000,127.0.0.1:*,localhost:*"]
    environment:
      <<: *s3
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://ctrflow@postgres:5432/mlflow
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_AUTH_CONFIG_PATH: /etc/mlflow-auth.ini
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?}
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["./mlflow-auth.ini:/etc/mlflow-auth.ini:ro", mlflow:/state]
    depends_on:
      postgres: {condition: service_healthy}
      buckets: {condition: service_completed_successfully}
    healthcheck:
      <<: *health-check
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:5000/health')"]

  deploy:
    <<: *image
    restart: "no"
    command: [ctrflow, deploy, "/pipelines/${MODEL:-ads}.yaml", --pool=gpu]
    environment: *clients
    volumes: ["${PIPELINES:-./pipelines}:/pipelines:ro"]
    depends_on: {prefect: {condition: service_healthy}}

  worker:
    <<: *image
    command: [prefect, worker, start, --pool=gpu, --type=process, --install-policy=never]
    environment: *clients
    volumes: ["${PIPELINES:-./pipelines}:/pipelines:ro", worker:/state, traffic:/traffic]
    depends_on:
      deploy: {condition: service_completed_successfully}
      mlflow: {condition: service_healthy}
    deploy: # remove this key on a machine without a GPU
      resources: {reservations: {devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]}}

  server: # it needs no other service to start, since it keeps the last version that served
    <<: *image
    image: ctrflow-serving
    build: {context: .., dockerfile: infra/serving.Dockerfile}
    command: [ctrflow, serve, "${MODEL:-ads}", --host=0.0.0.0, --port=8000, --traffic=/traffic, --wait]
    hostname: server # which names its file in /traffic
    stop_grace_period: 40s # the server gives its workers 30 s to end
    environment:
      <<: [*registry, *links]
      CTRFLOW_TOKEN: ${CTRFLOW_TOKEN:?}
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    volumes: [server:/state, traffic:/traffic] # the worker's monitor reads the history of requests in /traffic

  prometheus:
    image: prom/prometheus:v2.42.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [token]
    volumes:
      - prometheus:/prometheus
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro

secrets:
  token: {environment: CTRFLOW_TOKEN}

volumes: {postgres: {}, s3: {}, valkey: {}, mlflow: {}, worker: {}, server: {}, traffic: {}, prometheus: {}}
