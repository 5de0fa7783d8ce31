package live

// attachment is an element of a volume's list, which has at most one value of each type.
type attachment struct {
	value any
	next  *attachment
}

// Attached returns a volume's own value of type T, which begins as the zero value. A package keeps its in-memory state
// for a volume here, in an unexported type. So no other package can reach that state, and it is dropped with the volume.
func Attached[T any](v *Volume) *T {
	for {
		first := v.attachments.Load()
		if found := find[T](first); found != nil {
			return found
		}
		v.attachments.CompareAndSwap(first, &attachment{new(T), first})
	}
}

// Peek is Attached, but returns nil if there is no value yet. Most volumes never need one.
func Peek[T any](v *Volume) *T { return find[T](v.attachments.Load()) }

func find[T any](list *attachment) *T {
	for ; list != nil; list = list.next {
		if value, is := list.value.(*T); is {
			return value
		}
	}
	return nil
}
