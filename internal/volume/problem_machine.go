package volume

// The kinds of problem with what the kernel holds for a volume.
const (
	MountPointWritable Reason = "MountPointWritable"
	StillFrozen        Reason = "StillFrozen"
	DeviceStuck        Reason = "DeviceStuck"
	LimitMissing       Reason = "LimitMissing"
)
