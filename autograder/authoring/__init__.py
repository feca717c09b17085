"""Before the class: write a lab, test its tests, and make its hand-out."""
