# A second PostgreSQL, on the claim "drill": a copy of the volume of postgres.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: drill
spec:
  containers:
    - name: postgres
      image: postgres:15
      env:
        - {name: PGDATA, value: /data/postgres}
      readinessProbe:
        exec: {command: [pg_isready, --host=127.0.0.1]}
        periodSeconds: 1
        timeoutSeconds: 5
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: drill}
