package volume

// Excess returns what to add to the limit of a volume of a size, whose data was charged with so much at its source and
// uses so much here. Any copy differs a little in its metadata, which is passed over unless the volume is nearly full.
func Excess(size, charged, used int64) int64 {
	if excess := used - charged; excess > max(0, min(MiB, (size-charged)/2)) {
		return excess
	}
	return 0
}
