package volume

// The kinds of problem with what the kernel, a filesystem or the kubelet does for the driver.
const (
	StillFrozen        Reason = "StillFrozen"
	DeviceStuck        Reason = "DeviceStuck"
	LimitMissing       Reason = "LimitMissing"
	MountPointWritable Reason = "MountPointWritable"
	TrashStuck         Reason = "TrashStuck"
	NotRegistered      Reason = "NotRegistered"
)
