# Values that turn backups on, with the VolumeAttributesClass hostpath-csi-protected for claims that want them.
backups:
  existingSecret: hostpath-csi-backups
schedules:
  classes:
    protected:
      snapshots: hourly=24
      backups: hourly=6,daily=7,weekly=4
