# A pod with a volume of its own, which needs no claim and goes with the pod.
apiVersion: v1
kind: Pod
metadata:
  name: inline
spec:
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsUser: 1000
  containers:
    - name: shell
      image: busybox:1
      command: [sleep, "1000000"]
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      csi:
        driver: hostpath.csi.local
        volumeAttributes: {size: 64Mi}
