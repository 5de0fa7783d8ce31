// Package group shares one slow flush among concurrent callers, without a timer.
package group

import (
	"errors"
	"sync"
)

// Group batches items: a caller who arrives during a flush joins the next one.
type Group[T any] struct {
	flush    func([]T) error
	flushing sync.Mutex
	mu       sync.Mutex
	next     *batch[T]
}

type batch[T any] struct {
	items []T
	done  chan struct{}
	err   error
}

var errPanicked = errors.New("the shared flush panicked")

// New returns a Group that runs one flush at a time.
func New[T any](flush func([]T) error) *Group[T] { return &Group[T]{flush: flush} }

// Do returns the result of a flush that includes item and began after the call.
func (g *Group[T]) Do(item T) error {
	g.mu.Lock()
	b := g.next
	leads := b == nil
	if leads {
		b = &batch[T]{done: make(chan struct{}), err: errPanicked}
		g.next = b
	}
	b.items = append(b.items, item)
	g.mu.Unlock()
	if !leads {
		<-b.done
		return b.err
	}

	defer close(b.done)
	g.flushing.Lock()
	defer g.flushing.Unlock()
	g.mu.Lock()
	g.next = nil
	g.mu.Unlock()
	b.err = g.flush(b.items)
	return b.err
}
