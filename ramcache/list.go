package ramcache

// list is a doubly linked list whose nodes live inside their values, so that
// joining and leaving it allocate nothing.
type list[T any] struct{ front, back *node[T] }

type node[T any] struct {
	value      *T
	prev, next *node[T]
}

// oldest returns the value that has been in the list longest, or nil.
func (l *list[T]) oldest() *T {
	if l.front == nil {
		return nil
	}
	return l.front.value
}

func (l *list[T]) push(n *node[T], value *T) {
	*n = node[T]{value: value, prev: l.back}
	if l.back == nil {
		l.front = n
	} else {
		l.back.next = n
	}
	l.back = n
}

func (l *list[T]) remove(n *node[T]) {
	if n.prev == nil {
		l.front = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		l.back = n.prev
	} else {
		n.next.prev = n.prev
	}
	*n = node[T]{}
}
